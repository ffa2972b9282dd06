// A stand-in for libstdc++.so.6, to link against and never to load.
//
// A throw counts up, and a catch counts down, in the state that these two functions return. With a
// static libstdc++'s own copies, each error that torch catches from qgemm would leave the thread's
// std::uncaught_exceptions() one lower for good. So these two alone come from torch's libstdc++.
void __cxa_get_globals(void) {}
void __cxa_get_globals_fast(void) {}
