"""Describes a machine, from its drivers or from a machine file. It tests no pair.

machine.py has the class that holds the result of either.

From the drivers:

    links         a topology of what the driver claims
    usable        the same, less what is known to be faulty
    snapshot      the whole machine, as a file or a report holds it
    claims_alone  what is left to say if the links cannot be read
    in_helper     descriptions that a helper process makes for this one
    fabric        whether a device can use its fabric
    fitness       which GPUs are unfit to use, and why

From and to files:

    machine_file/  the format, its reader and its writer
    shipped        the files that come with the package
    fields         checks JSON against a schema
    json_layout    lays JSON out for people
"""
