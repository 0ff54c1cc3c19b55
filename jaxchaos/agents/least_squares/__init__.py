"""The feature map, learning rule, planner and change detector of `LeastSquaresQ`."""
