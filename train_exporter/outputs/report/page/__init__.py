"""The status page, which `report --html` also saves as one file."""
