/* A user of torch_peer.h in C99, for test/with_torch/test_c_api.py to call through ctypes. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <torch_peer.h>
#include <unistd.h>

struct Call {
  const char* device_type;
  int device;
  int peer;
  int status;
  int value;
  char message[1000];
};

static void note_status(struct Call* call, int status) {
  call->status = status;
  snprintf(call->message, sizeof call->message, "%s", torch_peer_last_error());
}

void count(struct Call* call) {
  note_status(call, torch_peer_device_count(call->device_type, &call->value));
}

void* ask(void* argument) {
  struct Call* call = argument;
  note_status(
      call, torch_peer_can_access_peer(call->device_type, call->device, call->peer, &call->value));
  return NULL;
}

void ask_into_null(struct Call* call) {
  note_status(call, torch_peer_can_access_peer(call->device_type, call->device, call->peer, NULL));
}

/* Each on a new thread, all at once. There may be at most 64. */
void ask_on_threads(struct Call* calls, int number) {
  pthread_t threads[64];
  for (int n = 0; n < number; ++n) pthread_create(&threads[n], NULL, ask, &calls[n]);
  for (int n = 0; n < number; ++n) pthread_join(threads[n], NULL);
}

/* One thread asks once another tells it to, and that other waits for the answer. */
enum Stage { NOT_BEGUN, WAITING, TOLD, ANSWERED };
static volatile enum Stage stage = NOT_BEGUN;

void ask_when_told(struct Call* call) {
  stage = WAITING;
  while (stage != TOLD) usleep(1000);
  ask(call);
  stage = ANSWERED;
}

int is_waiting_to_be_told(void) { return stage == WAITING; }

void tell_and_wait(void) {
  stage = TOLD;
  while (stage != ANSWERED) usleep(1000);
}

/* In a child that Python knows nothing of. */
void ask_after_fork(struct Call* call) {
  int ends[2];
  if (pipe(ends) != 0) return;
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    ask(call);
    _exit(write(ends[1], call, sizeof *call) < 0);
  }
  close(ends[1]);
  if (read(ends[0], call, sizeof *call) != sizeof *call) call->status = -1;
  close(ends[0]);
  waitpid(child, NULL, 0);
}
