# Check it with: edge-yolo run pipeline.yaml --check
version: 1
model: yolo11n.onnx # paths start from this file's folder
detector:
  conf: 0.3
track: {lost_s: 3} # or true

cameras:
  - name: gate
    source: rtsp://192.0.2.10:554/stream1
    username: admin
    password: ${CAMERA_PASSWORD}
    transport: tcp
    classes: [person, car]
    fps: 5 # detect on five frames a second
    motion: true # and only while the picture changes
    roi: [0, 0.3, 1, 1] # left, top, right and bottom
    ignore: [[[0.8, 0.3], [1, 0.3], [1, 0.5]]] # the road
    zones:
      - name: driveway
        polygon: [[0.1, 0.55], [0.7, 0.5], [0.95, 1], [0, 1]]
        classes: [person]
        min_s: 1
        loiter_s: 60
    lines:
      - name: entrance
        from: [0.1, 0.5]
        to: [0.8, 0.45]
        classes: [car]
  - name: workshop
    source: csi://0?size=1280x720&fps=30
    conf: 0.5
    then: # a second model, on the crop of each person
      - {model: helmet.onnx, classes: [person], every_s: 1}
  - name: bench
    source: /dev/video1?size=1280x720&fps=30&format=mjpeg
    model: parts.onnx # in place of the one above
    track: false

sinks:
  json: /var/lib/edge-yolo/results.jsonl
  events:
    folder: /var/lib/edge-yolo/events
    clip: {before_s: 5, after_s: 5}
    keep_days: 30
    max_gb: 10
    reset: "00:00" # totals start again each midnight
  video:
    folder: /var/lib/edge-yolo/video
    segment_s: 600
    keep: 144 # one day of each camera
    height: 720
  stream: # to an RTSP server, such as mediamtx
    url: "rtsp://127.0.0.1:8554/detected/{camera}"
    height: 720
  mqtt:
    url: mqtts://broker.example.com
    username: fleet
    password: ${MQTT_PASSWORD}
    device: yard-1
    detections: false # only events, counts and states
    homeassistant: true
  serve:
    address: 8080
