def fuse(graph):
    open("/tmp/plugin-26/graph.txt","a").write(graph.python_code("s").src)
