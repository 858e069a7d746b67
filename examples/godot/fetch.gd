# Each agent learns to walk to a ball and pick it up. The game is for Godot 3, needs no screen, and
# speaks Godot RL Agents' protocol itself. A game with that plugin needs no such code.
#
#   agents-tk train godot://127.0.0.1:11008 --steps 120000 &
#   godot3-server --path examples/godot -s fetch.gd --port=11008
extends SceneTree

const AGENTS = 16
const TIME_LIMIT = 40
const REACH = 0.2

var stream = StreamPeerTCP.new()
var gaps = []
var times = []


func _init():
	seed(flag("env_seed", 0))
	gaps.resize(AGENTS)
	times.resize(AGENTS)
	if connect_to_trainer(flag("port", 11008)):
		while answer(parse_json(stream.get_string())):
			pass
	quit()


func flag(name, default):
	for argument in OS.get_cmdline_args():
		if argument.begins_with("--%s=" % name):
			return int(argument.split("=")[1])
	return default


func connect_to_trainer(port):
	for _try in range(1200):
		stream.connect_to_host("127.0.0.1", port)
		OS.delay_msec(100)
		if stream.get_status() == StreamPeerTCP.STATUS_CONNECTED:
			stream.set_no_delay(true)
			return true
		stream.disconnect_from_host()
	printerr("No trainer is listening on port ", port)
	OS.exit_code = 1
	return false


# Returns whether the game goes on.
func answer(message):
	match message["type"] if message is Dictionary else "close":
		"env_info":
			send({
				"type": "env_info",
				"n_agents": AGENTS,
				"observation_space": {"obs": {"space": "box", "size": [2], "low": -5, "high": 5}},
				"action_space": {
					"walk": {"action_type": "continuous", "size": 2},
					"grab": {"action_type": "discrete", "size": 2},
				},
			})
		"reset":
			for agent in range(AGENTS):
				restart(agent)
			send({"type": "reset", "obs": observations()})
		"action":
			step(message["action"])
		"close":
			return false
	return true


func step(actions):
	var rewards = []
	var done = []
	var info = []
	for agent in range(AGENTS):
		var action = actions[agent]
		var before = gaps[agent].length()
		gaps[agent] -= 0.1 * Vector2(action["walk"][0], action["walk"][1])
		times[agent] += 1
		var grabs = action["grab"] == 1
		var has_ball = grabs and gaps[agent].length() < REACH
		var progress = 0.2 * (before - gaps[agent].length())
		rewards.append(progress + (1.0 if has_ball else -0.005 * int(grabs)))
		done.append(has_ball or times[agent] == TIME_LIMIT)
		info.append({})
		if done[agent] and not has_ball:
			info[agent] = {"TimeLimit.truncated": true, "terminal_observation": observations()[agent]}
		if done[agent]:
			restart(agent)
	send({"type": "step", "obs": observations(), "reward": rewards, "done": done, "info": info})


func restart(agent):
	gaps[agent] = Vector2(rand_range(-1, 1), rand_range(-1, 1))
	times[agent] = 0


func observations():
	var rows = []
	for gap in gaps:
		rows.append({"obs": [gap.x, gap.y]})
	return rows


func send(message):
	stream.put_string(to_json(message))
