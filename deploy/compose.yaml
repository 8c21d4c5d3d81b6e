# A node, its console and Prometheus. From the repository root:
#   BUNDLES=$PWD/bundles BUNDLE=vehicles.chipnode docker compose --file deploy/compose.yaml up --build --detach
# `--profile detect`, `--profile alerts` and `--profile fuse` add those services. With the first, set CAMERA=NAME:
# the detector reads detect-NAME.toml, and the console shows its frames.
name: chipnode

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-chipnode: &chipnode
  <<: *confined
  build: { context: .., dockerfile: deploy/Dockerfile }

x-companion: &companion
  <<: *chipnode
  depends_on:
    node: { condition: service_healthy }
  # The image's health check applies only to a node.
  healthcheck: { disable: true }

# Mount the directory, not the file: a bind-mounted file keeps its old inode when the host replaces it.
x-bundles: &bundles
  type: bind
  source: ${BUNDLES:?set BUNDLES to the full path of a directory of bundles, and BUNDLE to the name of one}
  target: /bundles
  read_only: true

# By default, this directory with its example config files.
x-settings: &settings
  type: bind
  source: ${SETTINGS:-.}
  target: /settings
  read_only: true

services:
  # Generates the keys on the first start. Services that only connect get a client key, never the node's secret key.
  keys:
    <<: *chipnode
    restart: "no"
    network_mode: none
    healthcheck: { disable: true }
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /keys/server.key_secret || chipnode keygen /keys --client console
        cp /keys/clients/console/* /client-keys
    volumes: ["keys:/keys", "console-keys:/client-keys"]

  node:
    <<: *chipnode
    depends_on:
      keys: { condition: service_completed_successfully }
    command:
      - serve
      - /bundles/${BUNDLE:-model.chipnode}
      - --name=node
      - --budget-ms=${BUDGET_MS:-50}
      - --keys=/keys
      - --listen=tcp://0.0.0.0:${CHIPS_PORT:-5555}
      - --publish=tcp://0.0.0.0:${DECISIONS_PORT:-5556}
      - --http=0.0.0.0:9555
      - --host-name=node
      # - --record=/recordings
    volumes: [*bundles, "keys:/keys:ro", "recordings:/recordings"]
    # The first two ports use CURVE. HTTP has no authentication, so it is published only on the host's loopback.
    ports:
      - "${CHIPS_PORT:-5555}:${CHIPS_PORT:-5555}"
      - "${DECISIONS_PORT:-5556}:${DECISIONS_PORT:-5556}"
      - "127.0.0.1:9555:9555"

  console:
    <<: *companion
    # The last line applies only if CAMERA is set; otherwise the console would show an absent detector as silent.
    command: >-
      console --connect=tcp://node:${DECISIONS_PORT:-5556} --keys=/client-keys
      --http=0.0.0.0:8080 --host-name=localhost
      ${CAMERA:+--connect=tcp://detect:5560 --insecure=tcp://detect:5560}
    healthcheck:
      test: [CMD, python3, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/')"]
    volumes: ["console-keys:/client-keys:ro"]
    ports: ["127.0.0.1:8080:8080"]

  # Copy this service for each camera, or list several `sources` in its settings.
  detect:
    <<: *companion
    profiles: [detect]
    command:
      - detect
      - --config=/settings/detect-${CAMERA:-gate}.toml
      - --model=/bundles/${BUNDLE:-model.chipnode}
      - --to=tcp://node:${CHIPS_PORT:-5555}
      - --keys=/client-keys
      # Frames for the console. CURVE here would need the node's secret key. The port is not published, and
      # any client on this network can already view the same frames on the console's page.
      - --publish=tcp://0.0.0.0:5560
      - --insecure=tcp://0.0.0.0:5560
    volumes: [*bundles, *settings, "console-keys:/client-keys:ro"]
    # devices: [/dev/video0]
    # group_add: [video]

  alerts:
    <<: *companion
    profiles: [alerts]
    command:
      - alerts
      - --config=/settings/alerts.toml
      - --connect=tcp://node:${DECISIONS_PORT:-5556}
      - --keys=/client-keys
      - --state=/state
    volumes: [*settings, "console-keys:/client-keys:ro", "events:/state"]

  # Add a --connect for each other node.
  fuse:
    <<: *companion
    profiles: [fuse]
    command:
      - fuse
      - --connect=tcp://node:${DECISIONS_PORT:-5556}
      - --publish=tcp://0.0.0.0:${TRACKS_PORT:-5557}
      - --keys=/keys
    volumes: ["keys:/keys:ro"]
    ports: ["${TRACKS_PORT:-5557}:${TRACKS_PORT:-5557}"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

volumes:
  keys:
  console-keys:
  recordings:
  events:
  metrics:
