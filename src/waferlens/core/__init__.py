"""Value types, errors and settings shared by all other packages."""
