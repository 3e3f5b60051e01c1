-- Requests the codes in the file CODES (one per line) in a loop, and checks each response status.
--
--     wrk -t1 -c256 -d10s -s wrk.lua http://127.0.0.1:8080 -- CODES [SUFFIX]
--
-- SUFFIX is a file with the request bytes that follow the code. The last line printed is JSON.
-- luacheck: read globals wrk, globals setup init request response done
-- luacheck: globals redirect_count bad_status_count

local threads = {}
local requests = {}
local request_index = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  local suffix = args[2] and assert(io.open(args[2], "rb")):read("*a")
  for code in io.lines((assert(args[1], "missing argument: expected the CODES file after --"))) do
    requests[#requests + 1] = suffix and "GET /" .. code .. suffix or wrk.format("GET", "/" .. code)
  end
  redirect_count, bad_status_count = 0, 0
end

function request()
  request_index = request_index % #requests + 1
  return requests[request_index]
end

function response(status)
  if status == 302 then
    redirect_count = redirect_count + 1
  else
    bad_status_count = bad_status_count + 1
  end
end

function done(summary)
  local errors = summary.errors
  local total_redirects = 0
  local total_errors = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    total_redirects = total_redirects + thread:get("redirect_count")
    total_errors = total_errors + thread:get("bad_status_count")
  end
  print(string.format('{"redirects":%d,"errors":%d,"micros":%d}',
    total_redirects, total_errors, summary.duration))
end
