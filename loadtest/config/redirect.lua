-- The conventional design: look the code up in Redis and count the click there, in one round trip.
-- luacheck: std ngx_lua
local redis = require("nginx.redis")

local POOL_OPTIONS = { pool_size = 1024 }

return function(socket)
  local code = ngx.var.uri
  local connection = redis:new()
  assert(connection:connect(socket, POOL_OPTIONS))
  connection:init_pipeline(2)
  connection:get(code)
  connection:incr("clicks:" .. code)
  local url = assert(connection:commit_pipeline())[1]
  connection:set_keepalive(0)
  if url == ngx.null then
    return ngx.exit(404)
  end
  ngx.status = 302
  ngx.header.location = url
  ngx.header.content_length = 0
end
