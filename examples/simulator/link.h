/* A client's end of wire format 1, over TCP or shared memory, for little-endian Linux. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { GREETING = 1, HELLO, EPISODES, STOP, WAITING, SUCCESS, COMPLETED, STOPPED };
enum { FLOAT32 = 1, UINT8, INT64, BOOL };
/* The first three are this client's own limits, and are lower than the format's. */
enum { MOST_ARRAYS = 64, LONGEST_TEXT = 8192, LARGEST_DATA = 1 << 24, TIMEOUT_SECONDS = 120 };

typedef struct { char magic[4]; uint16_t version, kind; uint32_t count, text; uint64_t data; } Prefix;
typedef struct { char name[64]; uint32_t dtype, rank, shape[6]; } Entry;

/* It holds one message: the last that came, or the next to go. */
typedef struct {
  int socket, is_shared;
  unsigned char *data;
  Prefix prefix;
  Entry entries[MOST_ARRAYS];
  char text[LONGEST_TEXT + 1];
} Link;

static void fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  exit(1);
}

static uint64_t aligned(uint64_t offset) { return (offset + 63) / 64 * 64; }

static uint64_t bytes_of(const Entry *entry) {
  uint64_t size = entry->dtype == FLOAT32 ? 4 : entry->dtype == INT64 ? 8 : 1;
  for (uint32_t axis = 0; axis < entry->rank && axis < 6; axis++) size *= entry->shape[axis];
  return size;
}

static void read_exactly(Link *link, void *place, size_t size) {
  for (ssize_t got; size; size -= got, place = (char *)place + got)
    if ((got = recv(link->socket, place, size, 0)) <= 0)
      fail(got < 0 && errno == EAGAIN ? "the trainer is silent" : "the trainer has gone");
}

/* A failure is left for the next read, which finds the trainer's reason if it gave one. */
static void write_all(Link *link, const void *place, size_t size) {
  for (ssize_t sent; size; size -= sent, place = (const char *)place + sent)
    if ((sent = send(link->socket, place, size, MSG_NOSIGNAL)) <= 0) return;
}

/* Returns the kind of the next message that is not a heartbeat. */
static int receive(Link *link) {
  Prefix *prefix = &link->prefix;
  do {
    read_exactly(link, prefix, sizeof *prefix);
    if (memcmp(prefix->magic, "ATKW", 4) || prefix->version != 1) fail("another wire format");
    if (prefix->count > MOST_ARRAYS || prefix->text > LONGEST_TEXT || prefix->data > LARGEST_DATA)
      fail("the message is too large for this client");
    read_exactly(link, link->entries, prefix->count * sizeof(Entry));
    read_exactly(link, link->text, prefix->text);
    link->text[prefix->text] = 0;
    if (!link->is_shared) read_exactly(link, link->data, prefix->data);
  } while (prefix->kind == WAITING);
  return prefix->kind;
}

/* Returns an array of the message that came, or NULL. `size` gets its length in bytes. */
static void *find_array(Link *link, const char *name, uint64_t *size) {
  uint64_t start = 0;
  for (uint32_t index = 0; index < link->prefix.count; index++) {
    *size = bytes_of(&link->entries[index]);
    if (*size > link->prefix.data || start > link->prefix.data - *size) fail("a malformed reply");
    if (!strncmp(link->entries[index].name, name, 64)) return link->data + start;
    start = aligned(start + *size);
  }
  return NULL;
}

static void begin_message(Link *link, int kind, const char *text) {
  link->prefix = (Prefix){{'A', 'T', 'K', 'W'}, 1, kind, 0, strlen(text), 0};
  snprintf(link->text, sizeof link->text, "%s", text);
}

/* Returns room for the caller to fill. A size of 0 leaves that axis out. */
static void *add_array(Link *link, const char *name, int dtype, uint32_t rows, uint32_t columns) {
  Entry *entry = &link->entries[link->prefix.count++];
  *entry = (Entry){"", dtype, (rows > 0) + (columns > 0), {rows, columns}};
  snprintf(entry->name, sizeof entry->name, "%s", name);
  uint64_t start = aligned(link->prefix.data);
  if ((link->prefix.data = start + bytes_of(entry)) > LARGEST_DATA) fail("the batch is too large");
  return link->data + start;
}

/* Sends the message, and returns the kind of the reply. */
static int exchange(Link *link) {
  write_all(link, &link->prefix, sizeof link->prefix);
  write_all(link, link->entries, link->prefix.count * sizeof(Entry));
  write_all(link, link->text, link->prefix.text);
  if (!link->is_shared) write_all(link, link->data, link->prefix.data);
  return receive(link);
}

static int dial(int family, const void *place, socklen_t size) {
  struct timeval timeout = {TIMEOUT_SECONDS, 0};
  for (int tries = 0; tries < 10 * TIMEOUT_SECONDS; tries++, usleep(100000)) {
    int connection = socket(family, SOCK_STREAM, 0), yes = 1;
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (family != AF_UNIX) setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    if (!connect(connection, place, size)) return connection;
    close(connection);
  }
  fail("no trainer is listening");
  return -1;
}

static void map_region(Link *link) {
  char path[128];
  if (strncmp(link->text, "agents-tk.", 10) || strchr(link->text, '/')) fail("a bad region");
  snprintf(path, sizeof path, "/dev/shm/%.100s", link->text);
  int region = open(path, O_RDWR | O_NOFOLLOW);
  if (region < 0 || posix_fallocate(region, 0, LARGEST_DATA)) fail("no room in shared memory");
  link->data = mmap(NULL, LARGEST_DATA, PROT_READ | PROT_WRITE, MAP_SHARED, region, 0);
  if (link->data == MAP_FAILED) fail("the region cannot be mapped");
  unlink(path);
  close(region);
}

/* Connects to tcp://HOST:PORT or shm://NAME, and takes the greeting. */
static void open_link(Link *link, const char *address) {
  char host[64], port[8];
  struct addrinfo *found, hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  if ((link->is_shared = sscanf(address, "shm://%40s", host) == 1)) {
    struct sockaddr_un place = {AF_UNIX, ""};
    int length = snprintf(place.sun_path + 1, sizeof place.sun_path - 1, "agents-tk.%s", host);
    link->socket = dial(AF_UNIX, &place, offsetof(struct sockaddr_un, sun_path) + 1 + length);
  } else if (sscanf(address, "tcp://%63[^:]:%7[0-9]", host, port) == 2 &&
             !getaddrinfo(host, port, &hints, &found)) {
    link->socket = dial(AF_INET, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    if (!(link->data = calloc(LARGEST_DATA, 1))) fail("out of memory");
  } else {
    fail("the address must be tcp://HOST:PORT or shm://NAME");
  }
  if (receive(link) != GREETING) fail(link->text);
  if (link->is_shared) map_region(link);
}
