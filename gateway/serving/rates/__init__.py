"""Teams' requests and tokens a minute."""
