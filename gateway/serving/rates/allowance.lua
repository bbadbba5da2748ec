-- Applies entries to teams' buckets, in order, by the rules of allowance.py and by Redis's clock.
--
-- ARGV[1] is a JSON list with an entry for each of KEYS, as redis_allowances.py writes it. An entry
-- has two buckets, requests and tokens. The reply has, for each entry, whether it was taken and
-- what both buckets then hold.

local MINUTE = 60000
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local replies = {}

for position, entry in ipairs(cjson.decode(ARGV[1])) do
  local key = KEYS[position]
  local is_admission, is_ahead, buckets = unpack(entry)
  local stored = redis.call('GET', key)
  local state = stored and cjson.decode(stored) or {at = now, limits = {0, 0}, used = {0, 0}}
  local elapsed, fits, life = math.max(now - state.at, 0), true, 0

  for i, bucket in ipairs(buckets) do
    local limit, known, cost = unpack(bucket)
    local old = state.limits[i]
    local used = math.max(state.used[i] - elapsed * old / MINUTE, 0)
    if stored and not is_admission then
      limit = old -- The request that ends may have started under an earlier limit.
    elseif limit < old then
      used = math.min(used, limit * math.max(used / old, 1))
    end
    if limit > 0 and (is_ahead or not stored) then
      used = math.max(used, known) -- After an outage, a restart or an eviction.
    end
    fits = fits and not (is_admission and limit > 0 and used + cost > limit)
    state.limits[i], state.used[i] = limit, used
  end

  for i, limit in ipairs(state.limits) do
    if limit > 0 then
      state.used[i] = math.max(state.used[i] + (fits and buckets[i][3] or 0), 0)
      life = math.max(life, state.used[i] * MINUTE / limit)
    end
  end

  state.at = now
  -- A full Redis allows DEL, and lets a script that has once written go on. So limits hold there
  -- too, for about a hundred bytes a team.
  redis.call('DEL', key)
  redis.call('SET', key, cjson.encode(state), 'PX', string.format('%.0f', life + MINUTE))
  replies[position] = {fits, state.used[1], state.used[2]}
end

return #replies > 0 and cjson.encode(replies) or '[]' -- cjson writes an empty table as {}.
