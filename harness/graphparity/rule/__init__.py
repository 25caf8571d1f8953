"""The comparator: pure numpy functions from traces to findings. It runs nothing and prints nothing."""
