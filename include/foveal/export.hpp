// Marks what the shared library exports. All else is hidden.
#pragma once

#if !defined(_WIN32)
#define FOVEAL_API __attribute__((visibility("default")))
#elif defined(FOVEAL_EXPORTS)
#define FOVEAL_API __declspec(dllexport)
#else
#define FOVEAL_API
#endif
