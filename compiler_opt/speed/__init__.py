"""How fast a build is, and which of its functions make it so."""
