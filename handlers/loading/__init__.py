"""From files to a network whose rules are known."""
