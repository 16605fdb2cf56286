"""Tables, figures and pages, made from what run folders hold."""
