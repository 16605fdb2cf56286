"""The networks of `direct`: fixed feature maps and a head, made of buffers alone."""
