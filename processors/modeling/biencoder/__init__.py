"""The bi-encoder: each distinct text becomes one vector, and a logit compares a state's vector with an option's."""
