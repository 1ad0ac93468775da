#pragma once

// test/oracles/test_declarations.py defines this as nothing, to set our functions beside the
// vendors'.
#ifndef SIM_API
#define SIM_API extern "C" __attribute__((visibility("default")))
#endif
