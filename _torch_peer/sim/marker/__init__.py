"""Runs marked tests on simulated machines.

The stand-ins must be in place before a process starts, and a driver starts only once in it. So a
second pytest starts with them, stops short of collecting, and forks a child for each test.

    client          the plug-in of the user's pytest, which reports each test
    server_process  starts the second pytest, and waits for each of its children
    server          the plug-in of the second pytest
    messages        what passes between the two
"""
