"""A queue before a GPU, in this process or on Ray. It knows neither the command line nor HTTP."""
