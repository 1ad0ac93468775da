"""Who answers for each device type: a registered back end, one of ours, or torch."""
