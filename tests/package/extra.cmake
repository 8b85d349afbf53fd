add_dependencies(${target} tilehound tilehound_cli)
