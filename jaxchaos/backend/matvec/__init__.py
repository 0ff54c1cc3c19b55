"""The product of a vector with a fixed matrix, in the fastest form for each platform."""
