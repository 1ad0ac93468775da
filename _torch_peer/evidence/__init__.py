"""What tests have found, the rules for judging by it, and how it is kept and explained."""
