-- Consumes tokens from a bucket. Uses the Redis server's clock, so node clocks may differ.
--
-- KEYS[1]: the bucket. A missing key means a full bucket, so the key expires once it has refilled.
-- ARGV[1]: capacity. ARGV[2]: refill rate in tokens per second. ARGV[3]: tokens to consume. A cost
-- of 0 requires one token and consumes none.
-- Returns 0 on success, or else the microseconds until enough tokens are available.

-- luacheck: read globals redis KEYS ARGV

-- Keeps retry delays and TTLs finite when `refill_rate` is zero or close to it.
local MAX_REFILL_SECONDS = 365 * 24 * 60 * 60

local capacity, refill_rate, cost = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])

local function compute_refill_seconds(tokens)
  return math.min(tokens / refill_rate, MAX_REFILL_SECONDS)
end

local time = redis.call("TIME")
local now_micros = time[1] * 1e6 + time[2]

local tokens = capacity
local stored = redis.call("HMGET", KEYS[1], "tokens", "at")
if stored[1] then
  -- The clock may go backwards, or belong to another server after a failover.
  local elapsed_seconds = math.max(0, now_micros - stored[2]) / 1e6
  tokens = math.min(capacity, stored[1] + elapsed_seconds * refill_rate)
end

local required_tokens = math.max(cost, 1)
if tokens < required_tokens then
  return math.ceil(compute_refill_seconds(required_tokens - tokens) * 1e6)
end
if cost == 0 then
  return 0
end

tokens = tokens - cost
redis.call("HSET", KEYS[1], "tokens", tokens, "at", now_micros)
redis.call("PEXPIRE", KEYS[1], math.ceil(compute_refill_seconds(capacity - tokens) * 1e3))
return 0
