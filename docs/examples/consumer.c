/* A consumer: prints the sensor, seq, outcome and label of each decision.
 *
 *   cc consumer.c -o consumer -lzmq -lmsgpackc
 *   ./consumer tcp://127.0.0.1:5556
 */
#include <msgpack.h>
#include <stdio.h>
#include <string.h>
#include <zmq.h>

/* Return the value of `key` in `map`, or nil if it is absent. */
static msgpack_object get_value(msgpack_object map, const char *key) {
    for (uint32_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++) {
        msgpack_object name = map.via.map.ptr[i].key;
        if (name.type == MSGPACK_OBJECT_STR && name.via.str.size == strlen(key) &&
            memcmp(name.via.str.ptr, key, strlen(key)) == 0)
            return map.via.map.ptr[i].val;
    }
    return (msgpack_object){.type = MSGPACK_OBJECT_NIL};
}

static void print_decision(msgpack_object decision) {
    const char *keys[] = {"sensor", "seq", "outcome", "label"};
    for (int i = 0; i < 4; i++) {
        msgpack_object_print(stdout, get_value(decision, keys[i]));
        putchar(i < 3 ? ' ' : '\n');
    }
    fflush(stdout);
}

int main(int argc, char **argv) {
    void *node_socket = zmq_socket(zmq_ctx_new(), ZMQ_SUB);
    int high_water_mark = 100000;
    int is_connected = 0;
    zmq_setsockopt(node_socket, ZMQ_RCVHWM, &high_water_mark, sizeof high_water_mark);
    zmq_setsockopt(node_socket, ZMQ_SUBSCRIBE, "decision/", strlen("decision/"));
    /* A node sends its status to each new subscriber, which confirms that the subscriptions are active. */
    zmq_setsockopt(node_socket, ZMQ_SUBSCRIBE, "status/", strlen("status/"));
    if (argc != 2 || zmq_connect(node_socket, argv[1]) < 0) {
        fprintf(stderr, "usage: consumer ENDPOINT\n");
        return 2;
    }

    char topic;
    zmq_msg_t payload;
    msgpack_unpacked message;
    zmq_msg_init(&payload);
    msgpack_unpacked_init(&message);
    /* The topic's first letter distinguishes decisions from status messages. */
    while (zmq_recv(node_socket, &topic, 1, 0) >= 0 && zmq_msg_recv(&payload, node_socket, 0) >= 0) {
        if (!is_connected) fprintf(stderr, "connected\n");
        is_connected = 1;
        if (topic == 'd' && msgpack_unpack_next(&message, zmq_msg_data(&payload), zmq_msg_size(&payload),
                                                NULL) == MSGPACK_UNPACK_SUCCESS)
            print_decision(message.data);
    }
    fprintf(stderr, "consumer: %s\n", zmq_strerror(zmq_errno()));
    return 1;
}
