"""CP under the Poisson loss, by multiplicative updates with momentum, for models side by side."""
