"""mbrl-il and its peers side by side, under one protocol."""
