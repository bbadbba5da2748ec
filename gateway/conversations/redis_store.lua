-- What RedisStore asks of Redis. Redis runs a call whole, so replicas cannot race past a limit.
--
-- KEYS are a conversation's list, and the two keys of its owner's account: a hash of what each
-- conversation costs, with the sum under "", and a sorted set of when each may have expired.
-- ARGV is an operation, the lifetime in seconds, `alone_for` of `redis_heirs.lua`, and the
-- operation's own arguments.
-- The answer is Redis's clock in milliseconds, an outcome, and perhaps records.

local list, costs, expiries = KEYS[1], KEYS[2], KEYS[3]
local lifetime = tonumber(ARGV[2])
local prefix, owner = string.match(costs, "^(.-:)costs:(.*)$")
local now = milliseconds()

local PAGE_BYTES, PAGE_RECORDS, LARGE_RECORD = 1048576, 1024, 65536

local function starts_with(record, start)
  return record and string.sub(record, 1, #start) == start
end

-- Calls `visit` with each record from `index` on, until it returns true. Large ones are fetched singly.
local function each_record(index, visit)
  local step = 1
  while true do
    local records = redis.call("LRANGE", list, index, index + step - 1)
    if #records == 0 then return end
    for _, record in ipairs(records) do
      if visit(record) then return end
    end
    index = index + #records
    step = #records[#records] > LARGE_RECORD and 1 or 16
  end
end

local function renew()
  for _, key in ipairs({list, costs, expiries}) do redis.call("EXPIRE", key, lifetime) end
end

local function forget(key)
  local cost = redis.call("HGET", costs, key)
  if cost then
    redis.call("HDEL", costs, key)
    redis.call("ZREM", expiries, key)
    redis.call("HINCRBY", costs, "", "-" .. cost)
  end
end

-- Whether the owner's conversations cost at most `limit`, with `cost` for this one. Expired ones
-- leave the account here: a few on each call, and more for as long as it is over the limit.
local function fits(cost, limit)
  while true do
    local due = redis.call("ZRANGEBYSCORE", expiries, "-inf", "(" .. now, "LIMIT", 0, 16)
    for _, key in ipairs(due) do
      local left = redis.call("PTTL", key)
      if left < 0 then forget(key) else redis.call("ZADD", expiries, now + left, key) end
    end
    local known = redis.call("HMGET", costs, "", list)
    if (known[1] or 0) - (known[2] or 0) + cost <= limit then return true end
    if #due == 0 then return false end
  end
end

local WIDTHS = {[196] = 1, [197] = 2, [198] = 4}  -- Of the length after each of msgpack's bins.

-- A record in which only the first `kept` fields after the head have their bytes. `turns.py` has
-- the layout. One that is laid out in another way is left whole.
local function cut(record, kept)
  local at = string.find(record, "\166prompt", 1, true)
  if not at then return record end
  local kept_end, emptied = at - 1, ""
  while at <= #record do
    local name_end = at + string.byte(record, at) - 160
    local width = name_end > at and WIDTHS[string.byte(record, name_end + 1)]
    if not width or name_end + 1 + width > #record then return record end
    local field_end = name_end + 1 + width + struct.unpack(">I" .. width, record, name_end + 2)
    if kept > 0 then
      kept_end = field_end
    else
      emptied = emptied .. string.sub(record, at, name_end) .. "\196\0"
    end
    at, kept = field_end + 1, kept - 1
  end
  return string.sub(record, 1, kept_end) .. emptied
end

local function is_intact(count, last)
  return count == 0 or starts_with(redis.call("LINDEX", list, count - 1), last)
end

-- Renames the list to its heir's, with its cost, unless the heir has another with this id. The rest
-- of the call is then the heir's. Says whether the list stays.
local function pass_on(heir)
  local name = prefix .. heir .. string.sub(list, #prefix + #owner + 1)
  local cost
  if redis.call("EXISTS", list) == 1 then
    if redis.call("RENAMENX", list, name) == 0 then return true end
    cost = redis.call("HGET", costs, list)
    forget(list)
  end
  list, costs, expiries = name, prefix .. "costs:" .. heir, prefix .. "expiries:" .. heir
  if cost then
    forget(list)
    redis.call("HSET", costs, list, cost)
    redis.call("HINCRBY", costs, "", cost)
    redis.call("ZADD", expiries, now + redis.call("PTTL", list), list)
    redis.call("EXPIRE", costs, lifetime)
    redis.call("EXPIRE", expiries, lifetime)
  end
  return false
end

local operations = {}

function operations.pass_on(heir)
  return pass_on(heir) and "stays" or "ok"
end

-- One page of "whole" records or of "heads", and the size of those records. After the first page,
-- `last` is the start of the record before `index`.
function operations.read(index, last, part)
  index = tonumber(index)
  renew()
  if not is_intact(index, last) then return "gone" end
  local page, size, outcome = {}, 0, "ok"
  each_record(index, function(record)
    page[#page + 1] = part == "heads" and cut(record, 0) or record
    size = size + #record
    if size >= PAGE_BYTES or #page >= PAGE_RECORDS then outcome = "more" end
    return outcome == "more"
  end)
  return outcome, {page, size}
end

-- One page of the records at `places`, with their prompts and sampled ids but nothing after those.
function operations.read_ids(count, last, places)
  if not is_intact(tonumber(count), last) then return "gone" end
  local page, size = {}, 0
  for number, place in ipairs(cjson.decode(places)) do
    local record = redis.call("LINDEX", list, place)
    page[number], size = cut(record, 2), size + #record
    if size >= PAGE_BYTES then break end
  end
  return "ok", page
end

function operations.renew()
  renew()
  return redis.call("EXISTS", list) == 1 and "ok" or "gone"
end

function operations.check_share(limit)
  return fits(0, tonumber(limit)) and "ok" or "share_full"
end

function operations.append(deadline, terms, last, first, ...)
  terms = cjson.decode(terms)
  local count, size = terms.count, terms.size
  if not is_intact(count, last) then
    if terms.extends then return "gone" end
    count, size = 0, 0
  end
  local is_repeated = false
  each_record(count, function(record)  -- Only what was added during this turn.
    count, size = count + 1, size + #record
    is_repeated = starts_with(record, first)
    return is_repeated
  end)
  if is_repeated then return "ok" end  -- The answer to an earlier try was lost.
  if now > tonumber(deadline) then return "late" end
  for _, record in ipairs({...}) do count, size = count + 1, size + #record end
  if count > terms.max_count or size > terms.max_size then return "too_large" end

  if terms.share > 0 then
    -- Redis refuses a script for want of memory only at its first write, so that must be one that
    -- it can refuse.
    redis.call("HINCRBY", costs, "", 0)
    local cost = size + count * terms.overhead + terms.fixed_cost
    if not fits(cost, terms.share) then
      renew()
      return "share_full"
    end
    forget(list)
    redis.call("HSET", costs, list, cost)
    redis.call("HINCRBY", costs, "", cost)
    redis.call("ZADD", expiries, now + lifetime * 1000, list)
  end
  redis.call("RPUSH", list, ...)
  renew()
  return "ok"
end

function operations.force(record)
  renew()  -- After a first write, even a full Redis takes the record.
  redis.call("RPUSH", list, record)
  renew()
  return "ok"
end

function operations.delete(deadline)
  if now > tonumber(deadline) then return "late" end
  local deleted = redis.call("DEL", list)
  forget(list)
  return deleted == 1 and "ok" or "gone"
end

local function run()
  local heir = ARGV[1] ~= "pass_on" and heir_of(prefix, owner, ARGV[3])
  if heir then pass_on(heir) end
  return operations[ARGV[1]](unpack(ARGV, 4))
end

local has_run, outcome, page = pcall(run)
if has_run then return {now, outcome, page} end
-- Redis 6 would bury a command's code, such as READONLY or OOM, in an error of the script.
local text = type(outcome) == "table" and outcome.err or outcome
return {err = string.match(text, "%-(%u%u+ [^\r\n]*)") or text}
