/* Stands in for the CUDA driver's checkpoint calls: one process on the first fake GPU, and steps only in order. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static enum state { UNINITIALISED, RUNNING, LOCKED, CHECKPOINTED } state;

static int step(const char *name, int pid, enum state from, enum state to) {
    char on[4096], off[4096];
    snprintf(on, sizeof on, "%s/%d.0", getenv("FAKE_GPUS"), pid);
    snprintf(off, sizeof off, "%s/suspended%d", getenv("FAKE_GPUS"), pid);
    if (!strcmp(name, getenv("FAKE_CUDA_HANGS"))) {
        while (!kill(pid, 0)) usleep(10000);
        return 401;
    }
    if (state != from || !strcmp(name, getenv("FAKE_CUDA_FAILS"))) return 401;
    if (to == CHECKPOINTED) sleep(atoi(getenv("FAKE_CUDA_DELAY_S")));
    state = to;
    return to == CHECKPOINTED ? rename(on, off) : from == CHECKPOINTED ? rename(off, on) : 0;
}

int cuInit(unsigned flags) { state = state ? state : RUNNING; return 0; }
int cuCheckpointProcessLock(int pid, void *arguments) { return step("Lock", pid, RUNNING, LOCKED); }
int cuCheckpointProcessCheckpoint(int pid, void *arguments) { return step("Checkpoint", pid, LOCKED, CHECKPOINTED); }
int cuCheckpointProcessRestore(int pid, void *arguments) { return step("Restore", pid, CHECKPOINTED, LOCKED); }
int cuCheckpointProcessUnlock(int pid, void *arguments) { return step("Unlock", pid, LOCKED, RUNNING); }
