/*
 * The interface between NCCL and a network plugin, versions 6 to 12.
 *
 * A plugin is a shared library that exports a table named ncclNetPlugin_vN for each version N
 * that it speaks. src/nccl/abi.rs describes the same layouts in Rust.
 *
 * Connecting. A comm carries messages one way. The receiving side calls listen, which fills a
 * handle, and NCCL takes the handle to the sending side. connect and accept never block: success
 * with a null comm asks for another call, and connect then gets the same handle at the same
 * address. A listener yields one comm, which does not depend on it.
 *
 * Moving data. isend and irecv start a request on registered memory. Success with a null request
 * means that nothing was started, and asks for another call. From iflush it means that there is
 * nothing to wait for. The k-th send with a tag lands in the k-th buffer posted with that tag, and
 * may be shorter than it. Once test reports a request done, the request is gone.
 *
 * Threads. One thread at a time calls isend, irecv, iflush and test for a comm. Another may
 * register and deregister on that comm meanwhile.
 *
 * Ending. There is no cancelling. deregMr must end all access to the memory, which is freed next,
 * and a close discards the requests that are still open.
 */

#ifndef FABWIRE_NCCL_NET_H
#define FABWIRE_NCCL_NET_H

#include <stddef.h>
#include <stdint.h>

#define NCCL_NET_HANDLE_MAXSIZE 128

/* Kinds of memory: bits of ptrSupport, and the type of a registration. */
#define NCCL_PTR_HOST 1
#define NCCL_PTR_CUDA 2
#define NCCL_PTR_DMABUF 4

/* What *request may hold on entry to irecv. NCCL tests the request regardless. */
#define NCCL_NET_OPTIONAL_RECV_COMPLETION 1

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,   /* this host or its provider failed */
    ncclInternalError = 3, /* a call broke the rules above */
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5, /* a bad setting, or ranks that disagree */
    ncclRemoteError = 6   /* the peer is dead, unreachable or unwilling */
} ncclResult_t;

typedef enum { NCCL_LOG_WARN = 2, NCCL_LOG_INFO = 3 } ncclDebugLogLevel;

typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel level, unsigned long subsystems,
                                  const char *file, int line, const char *format, ...);

typedef struct {
    int trafficClass; /* -1 for none */
} ncclNetCommConfig_t;

/* The physical devices that a device stands for. */
typedef struct {
    int ndevs;
    int devs[4];
} ncclNetVDeviceProps_v9_t;

typedef struct {
    int ndevs;
    int devs[8];
} ncclNetVDeviceProps_v12_t;

/* Properties. NCCL passes the struct uninitialised, and keeps the strings. */

#define NCCL_PROPERTIES_IDENTITY                                                                   \
    char *name;    /* unique among the devices */                                                  \
    char *pciPath; /* a resolved sysfs path, or null */                                            \
    uint64_t guid;                                                                                 \
    int ptrSupport

#define NCCL_PROPERTIES_LINK                                                                       \
    int speed; /* Mbit/s */                                                                        \
    int port;                                                                                      \
    float latency; /* microseconds */                                                              \
    int maxComms;                                                                                  \
    int maxRecvs /* the most buffers in one irecv */

#define NCCL_PROPERTIES_OFFLOAD                                                                    \
    int netDeviceType; /* 0: the GPU runs no network code */                                       \
    int netDeviceVersion

#define NCCL_PROPERTIES_SINCE_V9(members_type)                                                     \
    NCCL_PROPERTIES_IDENTITY;                                                                      \
    int regIsGlobal;                                                                               \
    int forceFlush;                                                                                \
    NCCL_PROPERTIES_LINK;                                                                          \
    NCCL_PROPERTIES_OFFLOAD;                                                                       \
    members_type vProps;                                                                           \
    size_t maxP2pBytes;                                                                            \
    size_t maxCollBytes

typedef struct {
    NCCL_PROPERTIES_IDENTITY;
    NCCL_PROPERTIES_LINK;
} ncclNetProperties_v6_t;

typedef struct {
    NCCL_PROPERTIES_IDENTITY;
    NCCL_PROPERTIES_LINK;
    NCCL_PROPERTIES_OFFLOAD;
} ncclNetProperties_v7_t;

typedef struct {
    NCCL_PROPERTIES_IDENTITY;
    int regIsGlobal;
    NCCL_PROPERTIES_LINK;
    NCCL_PROPERTIES_OFFLOAD;
} ncclNetProperties_v8_t;

typedef struct {
    NCCL_PROPERTIES_SINCE_V9(ncclNetVDeviceProps_v9_t);
} ncclNetProperties_v9_t, ncclNetProperties_v10_t;

typedef struct {
    NCCL_PROPERTIES_SINCE_V9(ncclNetVDeviceProps_v9_t);
    int maxMultiRequestSize;
} ncclNetProperties_v11_t;

typedef struct {
    NCCL_PROPERTIES_SINCE_V9(ncclNetVDeviceProps_v12_t);
    int maxMultiRequestSize;
    int16_t railId; /* -1 for unknown */
    int16_t planeId;
} ncclNetProperties_v12_t;

/*
 * The functions whose arguments have changed, each named after the first version that has it.
 * `profiler` and `events` serve NCCL's profiler, and `offload` network code on the GPU.
 */

typedef ncclResult_t ncclInit_v6(ncclDebugLogger_t log);
typedef ncclResult_t ncclInit_v10(ncclDebugLogger_t log, void *profiler);
typedef ncclResult_t ncclInit_v11(void **context, uint64_t communicator,
                                  ncclNetCommConfig_t *config, ncclDebugLogger_t log,
                                  void *profiler);

typedef ncclResult_t ncclListen_v6(int device, void *handle, void **listener);
typedef ncclResult_t ncclListen_v11(void *context, int device, void *handle, void **listener);

typedef ncclResult_t ncclConnect_v6(int device, void *handle, void **comm);
typedef ncclResult_t ncclConnect_v7(int device, void *handle, void **comm, void **offload);
typedef ncclResult_t ncclConnect_v10(int device, ncclNetCommConfig_t *config, void *handle,
                                     void **comm, void **offload);
typedef ncclResult_t ncclConnect_v11(void *context, int device, void *handle, void **comm,
                                     void **offload);

typedef ncclResult_t ncclAccept_v6(void *listener, void **comm);
typedef ncclResult_t ncclAccept_v7(void *listener, void **comm, void **offload);

typedef ncclResult_t ncclRegMr_v6(void *comm, void *data, int size, int type, void **mhandle);
typedef ncclResult_t ncclRegMr_v8(void *comm, void *data, size_t size, int type, void **mhandle);

typedef ncclResult_t ncclIsend_v6(void *comm, void *data, int size, int tag, void *mhandle,
                                  void **request);
typedef ncclResult_t ncclIsend_v9(void *comm, void *data, size_t size, int tag, void *mhandle,
                                  void **request);
typedef ncclResult_t ncclIsend_v10(void *comm, void *data, size_t size, int tag, void *mhandle,
                                   void *event, void **request);

typedef ncclResult_t ncclIrecv_v6(void *comm, int count, void **data, int *sizes, int *tags,
                                  void **mhandles, void **request);
typedef ncclResult_t ncclIrecv_v9(void *comm, int count, void **data, size_t *sizes, int *tags,
                                  void **mhandles, void **request);
typedef ncclResult_t ncclIrecv_v10(void *comm, int count, void **data, size_t *sizes, int *tags,
                                   void **mhandles, void **events, void **request);

/* What every table starts with. The arguments say which form of each function it has. */
#define NCCL_NET_FUNCTIONS(properties_v, init_v, listen_v, connect_v, accept_v, reg_v, data_v)     \
    const char *name; /* what NCCL_NET selects */                                                  \
    ncclInit_##init_v *init;                                                                       \
    ncclResult_t (*devices)(int *count);                                                           \
    ncclResult_t (*getProperties)(int device, ncclNetProperties_##properties_v##_t *properties);   \
    ncclListen_##listen_v *listen;                                                                 \
    ncclConnect_##connect_v *connect;                                                              \
    ncclAccept_##accept_v *accept;                                                                 \
    ncclRegMr_##reg_v *regMr;                                                                      \
    /* May be null. The descriptor is closed right after the call. */                              \
    ncclResult_t (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset,    \
                                int fd, void **mhandle);                                           \
    ncclResult_t (*deregMr)(void *comm, void *mhandle);                                            \
    ncclIsend_##data_v *isend;                                                                     \
    ncclIrecv_##data_v *irecv;                                                                     \
    /* Makes received data visible to the GPU. */                                                  \
    ncclResult_t (*iflush)(void *comm, int count, void **data, int *sizes, void **mhandles,        \
                           void **request);                                                        \
    /* `sizes` may be null. Otherwise it gets the real size of each buffer's message. */           \
    ncclResult_t (*test)(void *request, int *done, int *sizes);                                    \
    ncclResult_t (*closeSend)(void *comm);                                                         \
    ncclResult_t (*closeRecv)(void *comm);                                                         \
    ncclResult_t (*closeListen)(void *listener)

/* Both may be null. */
#define NCCL_NET_SINCE_V7                                                                          \
    ncclResult_t (*getDeviceMr)(void *comm, void *mhandle, void **device_mhandle);                 \
    ncclResult_t (*irecvConsumed)(void *comm, int count, void *request)

/* makeVDevice may be null. It appends a device that is made of physical ones. */
#define NCCL_NET_SINCE_V9(members_v)                                                               \
    NCCL_NET_SINCE_V7;                                                                             \
    ncclResult_t (*makeVDevice)(int *device, ncclNetVDeviceProps_##members_v##_t *members)

/* Each communicator has a context, from init to finalize. setNetAttr may be null. */
#define NCCL_NET_SINCE_V11(members_v)                                                              \
    NCCL_NET_SINCE_V9(members_v);                                                                  \
    ncclResult_t (*finalize)(void *context);                                                       \
    ncclResult_t (*setNetAttr)(void *context, void *hints)

typedef struct {
    NCCL_NET_FUNCTIONS(v6, v6, v6, v6, v6, v6, v6);
} ncclNet_v6_t;

typedef struct {
    NCCL_NET_FUNCTIONS(v7, v6, v6, v7, v7, v6, v6);
    NCCL_NET_SINCE_V7;
} ncclNet_v7_t;

typedef struct {
    NCCL_NET_FUNCTIONS(v8, v6, v6, v7, v7, v8, v6);
    NCCL_NET_SINCE_V7;
} ncclNet_v8_t;

typedef struct {
    NCCL_NET_FUNCTIONS(v9, v6, v6, v7, v7, v8, v9);
    NCCL_NET_SINCE_V9(v9);
} ncclNet_v9_t;

typedef struct {
    NCCL_NET_FUNCTIONS(v10, v10, v6, v10, v7, v8, v10);
    NCCL_NET_SINCE_V9(v9);
} ncclNet_v10_t;

typedef struct {
    NCCL_NET_FUNCTIONS(v11, v11, v11, v11, v7, v8, v10);
    NCCL_NET_SINCE_V11(v9);
} ncclNet_v11_t;

typedef struct {
    NCCL_NET_FUNCTIONS(v12, v11, v11, v11, v7, v8, v10);
    NCCL_NET_SINCE_V11(v12);
} ncclNet_v12_t;

#endif
