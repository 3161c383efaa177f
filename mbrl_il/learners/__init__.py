"""Online learners: the OLALGORITHM of Algorithm 1."""
