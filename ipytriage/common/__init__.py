"""What several of ipytriage's packages need. It uses only the standard library."""
