"""Tables, and every call of the raw ops."""
