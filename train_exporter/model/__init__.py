"""The records and names that all other packages share. This package imports none of them."""
