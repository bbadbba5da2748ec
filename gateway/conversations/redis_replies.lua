-- What RedisReplies asks of Redis. `reply_stores.py` has the rules.
--
-- KEYS are a hash of what each owner's replies cost, and a counter that orders uses.
-- ARGV is an operation, the prefix of all keys, the lifetime in seconds, an owner, `alone_for` of
-- `redis_heirs.lua`, and the operation's own arguments. After the prefix, an owner has these keys:
--
--   reply:OWNER:ID        a hash of one reply's fields
--   reply-index:OWNER     a hash from each id to "COST PARENT", which outlasts an expired reply
--   reply-uses:OWNER      a sorted set of the ids, by their last use
--   reply-links:OWNER     a sorted set of "PARENT ID", all of one score
--
-- A full Redis refuses a script only at its first write, and only if that write can add memory.

local owners, clock = KEYS[1], KEYS[2]
local prefix, lifetime, caller = ARGV[2], ARGV[3], ARGV[4]

local PAGE_BYTES, SWEPT_AT_ONCE, MOVED_AT_ONCE = 1048576, 16, 256
local MOVING = "moving!"  -- The answer to a call that must be made again.

local function key_of(owner, id) return prefix .. "reply:" .. owner .. ":" .. id end
local function index_of(owner) return prefix .. "reply-index:" .. owner end
local function uses_of(owner) return prefix .. "reply-uses:" .. owner end
local function links_of(owner) return prefix .. "reply-links:" .. owner end

-- A reply's cost and its parent, or nothing.
local function look_up(owner, id)
  local line = redis.call("HGET", index_of(owner), id)
  if not line then return nil end
  local cost, parent = string.match(line, "^(%d+) (.*)$")
  return tonumber(cost), parent
end

local function set_cost(id, parent, cost)
  local change = cost - (look_up(caller, id) or 0)
  redis.call("HINCRBY", owners, caller, change)
  redis.call("HSET", index_of(caller), id, cost .. " " .. parent)
end

local function links_from(owner, id, most)
  local from, to = "(" .. id .. " ", "(" .. id .. "!"
  return redis.call("ZRANGEBYLEX", links_of(owner), from, to, "LIMIT", 0, most)
end

local function exists(owner, id) return redis.call("EXISTS", key_of(owner, id)) == 1 end
local function is_deleted(owner, id)
  return redis.call("HEXISTS", key_of(owner, id), "deleted") == 1
end
local function oldest(owner) return redis.call("ZRANGE", uses_of(owner), 0, 0)[1] end

-- Removes a reply, and the deleted ones that only it needed. Gives what they cost.
local function drop(owner, id)
  local freed = 0
  repeat
    local cost, parent = look_up(owner, id)
    redis.call("DEL", key_of(owner, id))
    redis.call("ZREM", uses_of(owner), id)
    if not cost then break end
    redis.call("HDEL", index_of(owner), id)
    redis.call("ZREM", links_of(owner), parent .. " " .. id)
    redis.call("HINCRBY", owners, owner, -cost)
    freed, id = freed + cost, parent
  until not is_deleted(owner, id) or #links_from(owner, id, 1) > 0
  return freed
end

-- What each owner's replies cost, and the sum. A few expired ones leave each account first.
local function costs()
  local by_owner, sum = {}, 0
  for _, owner in ipairs(redis.call("HKEYS", owners)) do
    local id = oldest(owner)
    for _ = 1, SWEPT_AT_ONCE do
      if not id or exists(owner, id) then break end
      drop(owner, id)
      id = oldest(owner)
    end
    if id then
      by_owner[owner] = tonumber(redis.call("HGET", owners, owner))
      sum = sum + by_owner[owner]
    else
      redis.call("HDEL", owners, owner)
    end
  end
  return by_owner, sum
end

-- Frees `size` bytes if it can, and gives the number of evicted replies.
local function evict(by_owner, size)
  local count = 0
  while size > 0 and next(by_owner) do
    local largest = next(by_owner)
    for owner, cost in pairs(by_owner) do
      if cost > by_owner[largest] then largest = owner end
    end
    local id = oldest(largest)
    if id then
      local freed = drop(largest, id)
      by_owner[largest], size, count = by_owner[largest] - freed, size - freed, count + 1
    else
      by_owner[largest] = nil
    end
  end
  return count
end

-- Adds to `found` a reply and those before it that are not yet `known`, parents first. Gives their
-- cost, or nothing if the chain is broken.
local function walk(id, found, known)
  local path, sum = {}, 0
  while id ~= "" and not known[id] do
    local cost, parent = look_up(caller, id)
    if not cost then return nil end
    path[#path + 1], sum, id = id, sum + cost, parent
  end
  for place = #path, 1, -1 do found[#found + 1], known[path[place]] = path[place], true end
  return sum
end

local function renew(parents_first)
  if #parents_first == 0 then return end
  redis.call("EXPIRE", owners, lifetime)
  local now = redis.call("INCRBY", clock, #parents_first)
  for place = #parents_first, 1, -1 do
    redis.call("EXPIRE", key_of(caller, parents_first[place]), lifetime)
    redis.call("ZADD", uses_of(caller), now - place, parents_first[place])
  end
  for _, key in ipairs({clock, index_of(caller), uses_of(caller), links_of(caller)}) do
    redis.call("EXPIRE", key, lifetime)
  end
end

-- Makes `heir` the caller, and gives it some of the former caller's replies, parents first. Says
-- whether that was all of them.
local function pass_on(heir)
  local from = caller
  caller = heir
  local newest = redis.call("ZREVRANGE", uses_of(from), 0, MOVED_AT_ONCE - 1, "WITHSCORES")
  for place = 1, #newest, 2 do
    local id = newest[place]
    local cost, parent = look_up(from, id)
    redis.call("ZREM", uses_of(from), id)
    if cost then
      redis.call("HDEL", index_of(from), id)
      redis.call("ZREM", links_of(from), parent .. " " .. id)
      redis.call("HINCRBY", owners, from, -cost)
      if exists(from, id) then redis.call("RENAME", key_of(from, id), key_of(heir, id)) end
      set_cost(id, parent, cost)
      redis.call("ZADD", uses_of(heir), newest[place + 1], id)
      if parent ~= "" then redis.call("ZADD", links_of(heir), 0, parent .. " " .. id) end
    end
  end
  if #newest == 0 then return true end
  for _, key in ipairs({owners, index_of(heir), uses_of(heir), links_of(heir)}) do
    redis.call("EXPIRE", key, lifetime)
  end
  return not oldest(from)
end

local operations = {}

-- Takes keys, each followed by its heir. Gives those that have replies.
function operations.name_heirs(seconds, ...)
  redis.call("EXPIRE", owners, lifetime)  -- After a first write, even a full Redis goes on.
  local given, now, found = {...}, milliseconds(), {}
  for place = 1, #given, 2 do
    local key, line = given[place], string.format("%.0f %s", now, given[place + 1])
    redis.call("SET", prefix .. "heir:" .. key, line, "EX", seconds)
    if oldest(key) then found[#found + 1] = key end
  end
  return table.concat(found, " ")
end

function operations.pass_on(heir)
  return pass_on(heir) and "ok" or MOVING
end

-- Replies may cost `most`, and may grow by `unused`. Gives whether it is kept, and the evictions.
function operations.put(id, parent, cost, most, unused, max_chain, ...)
  cost = tonumber(cost)
  redis.call("HINCRBY", owners, caller, 0)
  local by_owner, sum = costs()
  local room = math.min(tonumber(most), sum + unused)
  local sharers = 1
  for owner in pairs(by_owner) do
    if owner ~= caller then sharers = sharers + 1 end
  end
  local chain = {}
  local earlier = (parent == "" or exists(caller, parent)) and walk(parent, chain, {})
  if not earlier or #chain >= tonumber(max_chain) then return {0, 0} end
  if (earlier + cost) * math.max(sharers, 2) > room then return {0, 0} end

  redis.call("DEL", key_of(caller, id))
  redis.call("HSET", key_of(caller, id), ...)
  set_cost(id, parent, cost)
  if parent ~= "" then redis.call("ZADD", links_of(caller), 0, parent .. " " .. id) end
  chain[#chain + 1] = id
  renew(chain)
  by_owner, sum = costs()
  local evicted = evict(by_owner, sum - room)
  return {exists(caller, id) and 1 or 0, evicted}
end

function operations.use(...)
  local found, known = {}, {}
  for _, id in ipairs({...}) do
    if exists(caller, id) and not is_deleted(caller, id) then walk(id, found, known) end
  end
  renew(found)
  return table.concat(found, " ")
end

-- One page, for the first of the ids. It is a single string, as a client is slow to parse many.
function operations.read(ids, ...)
  local page, size = {}, 0
  for id in string.gmatch(ids, "%S+") do
    for _, value in ipairs(redis.call("HMGET", key_of(caller, id), ...)) do
      page[#page + 1] = struct.pack("<i4", value and #value or -1)
      if value then page[#page + 1], size = value, size + #value end
    end
    if size >= PAGE_BYTES then break end
  end
  return table.concat(page)
end

function operations.after(id, most)
  local found, place = {[0] = id}, 0
  while found[place] and #found < tonumber(most) do
    for _, link in ipairs(links_from(caller, found[place], most - #found)) do
      found[#found + 1] = string.sub(link, #found[place] + 2)
    end
    place = place + 1
  end
  return table.concat(found, " ")
end

function operations.add_to(id, name, data, most)
  local key = key_of(caller, id)
  local cost, parent = look_up(caller, id)
  if not cost or not exists(caller, id) then return "gone" end
  local value = (redis.call("HGET", key, name) or "") .. data
  if #value > tonumber(most) then return "too_large" end
  redis.call("HSET", key, name, value)
  set_cost(id, parent, cost + #data)
  return "ok"
end

function operations.firsts(namespace, ids)
  local found = {}
  for id in string.gmatch(ids, "%S+") do
    local _, parent = look_up(caller, id)
    local is_own = redis.call("HGET", key_of(caller, id), "model") == namespace
    if is_own and not is_deleted(caller, id) then
      while parent and is_deleted(caller, parent) do _, parent = look_up(caller, parent) end
      if parent == "" then found[#found + 1] = id end
    end
  end
  return table.concat(found, " ")
end

function operations.delete(id, ...)
  local key = key_of(caller, id)
  local cost, parent = look_up(caller, id)
  if not cost or not exists(caller, id) or is_deleted(caller, id) then return 0 end
  if #links_from(caller, id, 1) == 0 then
    drop(caller, id)
    return 1
  end
  redis.call("EXPIRE", owners, lifetime)  -- After a first write, even a full Redis goes on.
  for _, name in ipairs({...}) do
    cost = cost - redis.call("HSTRLEN", key, name)
    redis.call("HDEL", key, name)
  end
  redis.call("HSET", key, "deleted", "1")
  set_cost(id, parent, cost)
  return 1
end

function operations.cost()
  local _, sum = costs()
  return sum
end

function operations.evict(size)
  local by_owner = costs()
  return evict(by_owner, tonumber(size))
end

local function run()
  local heir = ARGV[1] ~= "pass_on" and heir_of(prefix, caller, ARGV[5])
  if heir and not pass_on(heir) then return MOVING end
  return operations[ARGV[1]](unpack(ARGV, 6))
end

local has_run, answer = pcall(run)
if has_run then return answer end
-- Redis 6 would bury a command's code, such as READONLY or OOM, in an error of the script.
local text = type(answer) == "table" and answer.err or answer
return {err = string.match(text, "%-(%u%u+ [^\r\n]*)") or text}
