"""The datasets that users build."""
