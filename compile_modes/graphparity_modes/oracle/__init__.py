"""The oracle: the model at higher precision. The reference's distance from it is the noise."""
