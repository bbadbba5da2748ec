-- The start of both scripts: where a key's calls go once it has joined a team.
--
-- After the prefix, `heir:KEY` holds "TIME OWNER": when the key joined, and its team. That is for
-- replicas that have not heard yet. One that found the key alone after that time knows better: the
-- key has left its team again, and must not reach what the team has stored.

local function milliseconds()
  local time = redis.call("TIME")
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function heir_of(prefix, owner, alone_for)
  local line = redis.call("GET", prefix .. "heir:" .. owner)
  if not line then return nil end
  local joined, heir = string.match(line, "^(%d+) (.*)$")
  return milliseconds() - tonumber(alone_for) <= tonumber(joined) and heir or nil
end

