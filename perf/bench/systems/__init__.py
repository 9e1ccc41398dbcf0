"""One module for each system that is compared: how it is started, and how it is loaded."""
