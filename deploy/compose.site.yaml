# A whole site in one container. SITE_DIRECTORY holds site.toml and the files that it names. From the repository root:
#   SITE_DIRECTORY=$PWD/site docker compose --file deploy/compose.site.yaml up --build --detach
name: chipnode-site

services:
  site:
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [run, /site/site.toml]
    environment: { XDG_STATE_HOME: /state }
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Each of the three stages of a shutdown may take 15 s.
    stop_grace_period: 50s
    # The image's health check applies only to a node. `run` restarts its own children.
    healthcheck: { disable: true }
    # For the private ipc sockets.
    tmpfs: [/tmp]
    volumes:
      - type: bind
        source: ${SITE_DIRECTORY:?set SITE_DIRECTORY to the full path of the directory that contains site.toml}
        target: /site
        read_only: true
      - events:/state
      - recordings:/recordings
    # For a [console] with http = "0.0.0.0:8080" and host-name = "localhost".
    ports: ["127.0.0.1:8080:8080"]
    # devices: [/dev/video0]
    # group_add: [video]

volumes:
  events:
  recordings:
