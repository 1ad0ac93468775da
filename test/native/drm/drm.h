// linux/kfd_ioctl.h includes this header, which Debian 12 lacks, for the integer types alone.
#include <linux/types.h>
