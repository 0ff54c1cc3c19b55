"""Environment wrappers: discretisation and non-stationarity."""
