/* A feed: sends the uint8 chips on standard input to a node.
 *
 *   cc feed.c -o feed -lzmq -lmsgpackc
 *   ./feed tcp://127.0.0.1:5555 96 96 < chips.raw
 */
#include <msgpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

#define SENSOR "c-feed"
#define TOPIC "chip/" SENSOR "/"

static void *node_socket;
static msgpack_sbuffer buffer;
static msgpack_packer packer;
static int64_t stream;

static void exit_if_failed(int failed) {
    if (failed) {
        fprintf(stderr, "feed: %s; is a node listening there?\n", zmq_strerror(zmq_errno()));
        exit(1);
    }
}

static int64_t get_time_ns(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void pack_string(const char *value) {
    msgpack_pack_str_with_body(&packer, value, strlen(value));
}

static void pack_integer_entry(const char *key, int64_t value) {
    pack_string(key);
    msgpack_pack_int64(&packer, value);
}

/* Start a map with the three common keys. The caller must pack `extra_key_count` more. */
static void begin_message(size_t extra_key_count) {
    msgpack_sbuffer_clear(&buffer);
    msgpack_pack_map(&packer, 3 + extra_key_count);
    pack_integer_entry("v", 1);
    pack_integer_entry("stream", stream);
    pack_string("sensor");
    pack_string(SENSOR);
}

static void send_message(void) {
    exit_if_failed(zmq_send(node_socket, TOPIC, strlen(TOPIC), ZMQ_SNDMORE) < 0);
    exit_if_failed(zmq_send(node_socket, buffer.data, buffer.size, 0) < 0);
}

int main(int argc, char **argv) {
    if (argc != 4 || atoi(argv[2]) < 1 || atoi(argv[3]) < 1) {
        fprintf(stderr, "usage: feed ENDPOINT HEIGHT WIDTH < CHIPS\n");
        return 2;
    }
    int height = atoi(argv[2]);
    int width = atoi(argv[3]);
    int enabled = 1;
    int timeout_ms = 10000;
    size_t chip_bytes = (size_t)height * width;
    char *pixels = malloc(chip_bytes);
    char subscription[256];
    void *context = zmq_ctx_new();

    /* A PUB socket drops what it sends before the node has subscribed. An XPUB socket can wait for that. */
    node_socket = zmq_socket(context, ZMQ_XPUB);
    zmq_setsockopt(node_socket, ZMQ_XPUB_NODROP, &enabled, sizeof enabled);
    zmq_setsockopt(node_socket, ZMQ_RCVTIMEO, &timeout_ms, sizeof timeout_ms);
    zmq_setsockopt(node_socket, ZMQ_LINGER, &timeout_ms, sizeof timeout_ms);
    exit_if_failed(zmq_connect(node_socket, argv[1]) < 0);
    exit_if_failed(zmq_recv(node_socket, subscription, sizeof subscription, 0) < 0);

    msgpack_packer_init(&packer, &buffer, msgpack_sbuffer_write);
    stream = get_time_ns();
    int64_t seq = 0;
    for (; fread(pixels, chip_bytes, 1, stdin) == 1; seq++) {
        begin_message(5);
        pack_integer_entry("seq", seq);
        pack_integer_entry("time_ns", get_time_ns());
        pack_string("shape");
        msgpack_pack_array(&packer, 2);
        msgpack_pack_int(&packer, height);
        msgpack_pack_int(&packer, width);
        pack_string("dtype");
        pack_string("uint8");
        pack_string("data");
        msgpack_pack_bin_with_body(&packer, pixels, chip_bytes);
        send_message();
    }
    /* A final heartbeat with `last_seq` lets the node count trailing losses. */
    begin_message(1);
    pack_integer_entry("last_seq", seq - 1);
    send_message();

    msgpack_sbuffer_destroy(&buffer);
    free(pixels);
    zmq_close(node_socket);
    return zmq_ctx_term(context);
}
