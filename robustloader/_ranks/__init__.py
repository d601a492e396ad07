"""Being one rank of a distributed job."""
