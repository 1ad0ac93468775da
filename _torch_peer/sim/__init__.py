"""The simulator's Python side: it starts programs on stand-ins for the vendors' libraries.

    machines, shipped/, pasted/      find a machine: a shipped one, a file, or a pasted text
    launch                           runs a command on it
    pytest_plugin, marker/           run a test on it
    stand_ins, machine_words, rates  put csrc/sim's libraries in place, and tell them the machine
    sysfs_tree, pci_layout, kfd_tree write its part of sysfs
    registered                       stands in for a device type that has no vendor here

Every pytest run loads this file, so it imports nothing.
"""

#: The name of the pytest marker, which both the plug-in and its second process need.
MARKER = "peer_machine"
