/* Asserts that ffi/nccl_net.h has the layouts of NCCL's own headers on 64-bit Linux. */

#ifndef LAYOUT_H
#define LAYOUT_H

#include "nccl_net.h"

#define SIZE(type, size) _Static_assert(sizeof(type) == (size), #type)
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == (offset), #type " " #field)

#define TABLE(type, size)                                                                          \
    SIZE(type, size);                                                                              \
    AT(type, name, 0);                                                                             \
    AT(type, init, 8);                                                                             \
    AT(type, devices, 16);                                                                         \
    AT(type, getProperties, 24);                                                                   \
    AT(type, listen, 32);                                                                          \
    AT(type, connect, 40);                                                                         \
    AT(type, accept, 48);                                                                          \
    AT(type, regMr, 56);                                                                           \
    AT(type, regMrDmaBuf, 64);                                                                     \
    AT(type, deregMr, 72);                                                                         \
    AT(type, isend, 80);                                                                           \
    AT(type, irecv, 88);                                                                           \
    AT(type, iflush, 96);                                                                          \
    AT(type, test, 104);                                                                           \
    AT(type, closeSend, 112);                                                                      \
    AT(type, closeRecv, 120);                                                                      \
    AT(type, closeListen, 128)

TABLE(ncclNet_v6_t, 136);
TABLE(ncclNet_v7_t, 152);
TABLE(ncclNet_v8_t, 152);
TABLE(ncclNet_v9_t, 160);
TABLE(ncclNet_v10_t, 160);
TABLE(ncclNet_v11_t, 176);
TABLE(ncclNet_v12_t, 176);
AT(ncclNet_v7_t, irecvConsumed, 144);
AT(ncclNet_v9_t, makeVDevice, 152);
AT(ncclNet_v11_t, finalize, 160);
AT(ncclNet_v12_t, setNetAttr, 168);

#define PROPERTIES(type, size, speed_at)                                                           \
    SIZE(type, size);                                                                              \
    AT(type, pciPath, 8);                                                                          \
    AT(type, guid, 16);                                                                            \
    AT(type, ptrSupport, 24);                                                                      \
    AT(type, speed, speed_at);                                                                     \
    AT(type, port, (speed_at) + 4);                                                                \
    AT(type, latency, (speed_at) + 8);                                                             \
    AT(type, maxComms, (speed_at) + 12);                                                           \
    AT(type, maxRecvs, (speed_at) + 16)

PROPERTIES(ncclNetProperties_v6_t, 48, 28);
PROPERTIES(ncclNetProperties_v7_t, 56, 28);
PROPERTIES(ncclNetProperties_v8_t, 64, 32);
PROPERTIES(ncclNetProperties_v9_t, 104, 36);
PROPERTIES(ncclNetProperties_v10_t, 104, 36);
PROPERTIES(ncclNetProperties_v11_t, 112, 36);
PROPERTIES(ncclNetProperties_v12_t, 128, 36);
AT(ncclNetProperties_v7_t, netDeviceType, 48);
AT(ncclNetProperties_v8_t, regIsGlobal, 28);
AT(ncclNetProperties_v8_t, netDeviceType, 52);
AT(ncclNetProperties_v9_t, forceFlush, 32);
AT(ncclNetProperties_v9_t, vProps, 64);
AT(ncclNetProperties_v9_t, maxP2pBytes, 88);
AT(ncclNetProperties_v11_t, maxMultiRequestSize, 104);
AT(ncclNetProperties_v12_t, maxP2pBytes, 104);
AT(ncclNetProperties_v12_t, maxMultiRequestSize, 120);
AT(ncclNetProperties_v12_t, railId, 124);
AT(ncclNetProperties_v12_t, planeId, 126);
SIZE(ncclNetVDeviceProps_v9_t, 20);
SIZE(ncclNetVDeviceProps_v12_t, 36);
SIZE(ncclResult_t, 4);

#endif
