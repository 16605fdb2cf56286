"""The core: statistics that add up over sites, and the learners that fit models from them."""
