"""What a flow stores, and how a later run finds it again."""
