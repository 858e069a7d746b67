/* A hunter learns to catch prey that wanders. It runs PPO's policy itself, from plain weights.
 *
 *   cc -O2 -o chase chase.c -lm
 *   agents-tk train shm://chase & ./chase shm://chase
 */
#include "link.h"

#include <math.h>

enum { INSTANCES = 16, INPUTS = 2, MOVES = 4, TIME_LIMIT = 40, WIDEST = 1024, MOST_STEPS = 1 << 16 };
enum { CONTINUES, TERMINATED, TRUNCATED };

typedef struct { float gap[INPUTS], gained; int time; } World;
typedef struct { int64_t start, length, ending, instance; float final[INPUTS]; } Episode;

static World worlds[INSTANCES];
static Episode episodes[MOST_STEPS];
static float returns, finished;

/* The policy is copied out of the link, whose data the next batch overwrites. */
static struct { char layers[LONGEST_TEXT + 1]; float *weights[MOST_ARRAYS]; int sizes[MOST_ARRAYS]; } policy;

static void reset(World *world) {
  *world = (World){{2 * drand48() - 1, 2 * drand48() - 1}, 0, 0};
}

static int step(World *world, int move, float *reward) {
  float before = hypotf(world->gap[0], world->gap[1]);
  world->gap[move / 2] += move % 2 ? 0.1f : -0.1f;
  for (int axis = 0; axis < INPUTS; axis++) world->gap[axis] += 0.04 * (drand48() - 0.5);
  float distance = hypotf(world->gap[0], world->gap[1]);
  *reward = (distance < 0.1f) + 0.1f * (before - distance);
  world->gained += *reward;
  return distance < 0.1f ? TERMINATED : ++world->time == TIME_LIMIT ? TRUNCATED : CONTINUES;
}

static int64_t count_in(Link *link, const char *name) {
  uint64_t size;
  int64_t *count = find_array(link, name, &size);
  if (!count || size != sizeof *count) fail("a malformed reply");
  return *count;
}

static void take_policy(Link *link) {
  const char *form = "weights stochastic ";
  if (!link->text[0]) return; /* The version is the same. */
  if (strncmp(link->text, form, strlen(form))) fail("this example runs only PPO");
  strcpy(policy.layers, link->text + strlen(form));
  for (int index = 0; index < MOST_ARRAYS; index++) {
    char name[32];
    uint64_t size;
    sprintf(name, "weight_%d", index);
    void *array = find_array(link, name, &size);
    if (!array) break;
    if (!(policy.weights[index] = realloc(policy.weights[index], size))) fail("out of memory");
    memcpy(policy.weights[index], array, size);
    policy.sizes[index] = size / sizeof(float);
  }
}

static int draw_move(const float *observation) {
  float values[WIDEST], sums[WIDEST], **weights = policy.weights;
  int width = INPUTS, used = 0, length, best = 0;
  char layer[16];
  memcpy(values, observation, INPUTS * sizeof(float));
  for (char *rest = policy.layers; sscanf(rest, "%15s%n", layer, &length) == 1; rest += length) {
    if (!strcmp(layer, "standardize")) {
      float *mean = weights[used], *scale = weights[used + 1], *limit = weights[used + 2];
      for (int i = 0; i < width; i++)
        values[i] = fmaxf(-limit[i], fminf(limit[i], (values[i] - mean[i]) * scale[i]));
      used += 3;
    } else if (!strcmp(layer, "dense")) {
      int units = policy.sizes[used + 1];
      if (units > WIDEST) fail("a layer is too wide for this example");
      memcpy(sums, weights[used + 1], units * sizeof(float));
      for (int i = 0; i < width; i++)
        for (int j = 0; j < units; j++) sums[j] += values[i] * weights[used][i * units + j];
      memcpy(values, sums, (width = units) * sizeof(float));
      used += 2;
    } else if (!strcmp(layer, "tanh")) {
      for (int i = 0; i < width; i++) values[i] = tanhf(values[i]);
    } else {
      fail("this example runs only tanh networks");
    }
  }
  /* The largest logit, after Gumbel noise, is a draw from their softmax. */
  for (int move = 0; move < MOVES; move++)
    if ((values[move] -= log(-log(drand48()))) > values[best]) best = move;
  return best;
}

/* Plays straight into the message. It sends no log-probabilities, so the trainer finds them. */
static void play(Link *link, int64_t version, int64_t wanted) {
  int each = ((wanted < MOST_STEPS ? wanted : MOST_STEPS) + INSTANCES - 1) / INSTANCES;
  int steps = each * INSTANCES, count = 0;
  begin_message(link, EPISODES, "");
  *(int64_t *)add_array(link, "policy_version", INT64, 0, 0) = version;
  float *observations = add_array(link, "observation", FLOAT32, steps, INPUTS);
  int64_t *actions = add_array(link, "action", INT64, steps, 0);
  float *rewards = add_array(link, "reward", FLOAT32, steps, 0);
  returns = finished = 0;
  for (int row = 0, start = 0; row < steps; row++) {
    World *world = &worlds[row / each];
    memcpy(observations + row * INPUTS, world->gap, sizeof world->gap);
    int ending = step(world, actions[row] = draw_move(world->gap), &rewards[row]);
    if (ending != CONTINUES || (row + 1) % each == 0) {
      episodes[count++] =
          (Episode){start, row + 1 - start, ending, row / each, {world->gap[0], world->gap[1]}};
      start = row + 1;
    }
    if (ending != CONTINUES) returns += world->gained, finished++, reset(world);
  }
  int64_t *starts = add_array(link, "episode/start", INT64, count, 0);
  int64_t *lengths = add_array(link, "episode/length", INT64, count, 0);
  int64_t *endings = add_array(link, "episode/ending", INT64, count, 0);
  int64_t *instances = add_array(link, "episode/instance", INT64, count, 0);
  float *finals = add_array(link, "final/observation", FLOAT32, count, INPUTS);
  for (int index = 0; index < count; index++) {
    Episode *episode = &episodes[index];
    starts[index] = episode->start, lengths[index] = episode->length;
    endings[index] = episode->ending, instances[index] = episode->instance;
    memcpy(finals + index * INPUTS, episode->final, sizeof episode->final);
  }
}

int main(int count, char **arguments) {
  static Link link;
  char hello[1024];
  const char *token = getenv("AGENTS_TK_TOKEN");
  if (token && strpbrk(token, "\"\\")) fail("this example takes no quote or backslash in a token");
  snprintf(hello, sizeof hello,
           "{\"token\": \"%.500s\", \"settings\": {\"steps\": 20000},"
           " \"spec\": {\"observation\": {\"shape\": [%d]}, \"action\": {\"choices\": %d}}}",
           token ? token : "", INPUTS, MOVES);
  srand48(0);
  for (int index = 0; index < INSTANCES; index++) reset(&worlds[index]);
  open_link(&link, count > 1 ? arguments[1] : "tcp://127.0.0.1:11010");
  begin_message(&link, HELLO, hello);
  while (exchange(&link) == SUCCESS) {
    int64_t version = count_in(&link, "policy_version"), wanted = count_in(&link, "steps_wanted");
    take_policy(&link);
    play(&link, version, wanted);
    if (finished) printf("Policy %ld: mean return %.2f\n", (long)version, returns / finished);
  }
  if (link.prefix.kind != COMPLETED && link.prefix.kind != STOPPED) fail(link.text);
  puts(link.text);
  return 0;
}
