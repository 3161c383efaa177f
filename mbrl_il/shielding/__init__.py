"""Starting from the user's controller, and keeping limits while learning."""
