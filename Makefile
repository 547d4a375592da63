
# Its older MuJoCo owns the same files as the newest, so it gets a folder of its own.
.venv/robotics: .venv/installed-dev
	rm -rf $@ $@.partial
	$(BIN)/pip install --no-deps --target $@.partial gymnasium-robotics "mujoco<3.12"
	$(BIN)/pip install etils[epath] glfw pyopengl pettingzoo jinja2
	mv $@.partial $@
