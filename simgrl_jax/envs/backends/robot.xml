<!-- A seven-joint arm with the proportions of an xArm 7, at a table. Each task removes the other's objects. -->
<mujoco model="robot at a table">
  <compiler angle="radian"/>
  <statistic extent="1.5"/>
  <visual>
    <quality shadowsize="0"/>
  </visual>

  <asset>
    <texture name="sky" type="skybox" builtin="gradient" rgb1="1 1 1" width="32" height="32"/>
    <texture name="table" type="2d" builtin="flat" rgb1="1 1 1" rgb2="1 1 1" width="128" height="256"/>
    <material name="table" texture="table" specular="0.2" shininess="0.2"/>
    <material name="pedestal" rgba="0.925 0.835 0.655 1" specular="0.5" shininess="0.8"/>
    <material name="floor" rgba="0.2 0.3 0.3 1" specular="0"/>
    <material name="shell" rgba="0.95 0.95 0.95 1" specular="0.6" shininess="0.6"/>
    <material name="metal" rgba="0.55 0.54 0.53 1"/>
    <material name="rubber" rgba="0.05 0.05 0.05 1"/>
    <material name="box" rgba="0.8 0 0 1"/>
  </asset>

  <!-- Contact bit 1: geoms that collide with the hand and the peg. Bit 2: geoms that support the box.
       Contacts are much stiffer than the weld, or it would press the peg through the box's floor. -->
  <default>
    <geom contype="0" conaffinity="0" solref="0.004 1" solimp="0.99 0.99 0.001"/>
    <light directional="true" castshadow="false"/>
    <site group="4"/>
    <default class="arm">
      <joint axis="0 0 1" armature="1" frictionloss="1" range="-6.283 6.283"/>
      <geom type="capsule" material="shell" mass="0"/>
      <default class="band">
        <geom type="cylinder" material="metal"/>
      </default>
      <default class="finger">
        <geom type="box" material="rubber" contype="1"/>
      </default>
    </default>
    <default class="box">
      <geom type="box" material="box" mass="1.8" conaffinity="1"/>
    </default>
  </default>

  <worldbody>
    <camera name="front" pos="2.1 0.3 1.4" euler="0 0.83 1.57" fovy="50"/>
    <!-- The ambient term replaces three purely ambient lights. -->
    <light dir="0.2 0.2 -0.8" diffuse="0.3 0.3 0.3" ambient="0.25 0.25 0.25"/>
    <geom name="floor" type="plane" pos="1.2 -2 0" size="1 10 1" material="floor" conaffinity="2"/>
    <geom name="pedestal" type="box" pos="0.75 0 0.71" size="0.4 0.4 0.01" material="pedestal"/>
    <geom name="mount" type="box" pos="1.07 0.3 0.721" size="0.08 0.08 0.002" material="metal"/>
    <geom name="table" type="box" pos="1.555 0.3 0.53625" size="0.3 0.6 0.04375" material="table" conaffinity="3"/>

    <body name="command" mocap="true" quat="0 1 0 0"/>

    <body name="base" pos="1.09 0.3 0.72" childclass="arm">
      <geom type="cylinder" fromto="0 0 0 0 0 0.15" size="0.056"/>
      <geom class="band" pos="0 0 0.155" size="0.052 0.005"/>
      <body name="link1" pos="0 0 0.267" gravcomp="1">
        <joint name="joint1" damping="10"/>
        <geom fromto="0 0 -0.09 0 -0.01 0" size="0.05" mass="0.426"/>
        <body name="link2" euler="-1.5708 0 0" gravcomp="1">
          <joint name="joint2" damping="10" range="-2.059 2.094"/>
          <geom class="band" size="0.046 0.07"/>
          <geom fromto="0 0 0.025 0 -0.17 0" size="0.05" mass="0.561"/>
          <geom class="band" fromto="0 -0.185 0 0 -0.195 0" size="0.05"/>
          <body name="link3" pos="0 -0.293 0" euler="1.5708 0 0" gravcomp="1">
            <joint name="joint3" damping="5"/>
            <geom fromto="0 0 -0.09 0.0525 0.01 0" size="0.046" mass="0.445"/>
            <body name="link4" pos="0.0525 0 0" euler="1.5708 0 0" gravcomp="1">
              <joint name="joint4" damping="5" range="-0.192 3.927"/>
              <geom class="band" size="0.042 0.064"/>
              <geom fromto="0 0 0.02 0.0775 -0.07 0" size="0.044" mass="0.262"/>
              <geom fromto="0.0775 -0.07 0 0.0775 -0.17 0" size="0.043" mass="0.262"/>
              <geom class="band" fromto="0.0775 -0.18 0 0.0775 -0.19 0" size="0.044"/>
              <body name="link5" pos="0.0775 -0.3425 0" euler="1.5708 0 0" gravcomp="1">
                <joint name="joint5" damping="5"/>
                <geom fromto="0 0 -0.14 0 0.01 0" size="0.039" mass="0.186"/>
                <body name="link6" euler="1.5708 0 0" gravcomp="1">
                  <joint name="joint6" damping="2" range="-1.693 3.1416"/>
                  <geom class="band" size="0.035 0.054"/>
                  <geom fromto="0 0 0.01 0.076 0 0" size="0.038" mass="0.156"/>
                  <geom type="cylinder" fromto="0.076 0 0 0.076 0.07 0" size="0.04" mass="0.157"/>
                  <body name="link7" pos="0.076 0.097 0" euler="-1.5708 0 0" gravcomp="1">
                    <joint name="joint7" damping="2"/>
                    <geom name="flange" class="band" fromto="0 0 -0.027 0 0 0.005" size="0.038"/>
                    <geom name="palm" type="box" pos="0 0 0.04" size="0.03 0.048 0.035" mass="0.856" contype="1"/>
                    <geom class="finger" pos="0 0.029 0.095" euler="0.55 0 0" size="0.012 0.008 0.032"/>
                    <geom class="finger" pos="0 -0.029 0.095" euler="-0.55 0 0" size="0.012 0.008 0.032"/>
                    <geom class="finger" pos="0 0.009 0.142" size="0.014 0.007 0.026"/>
                    <geom class="finger" pos="0 -0.009 0.142" size="0.014 0.007 0.026"/>
                    <site name="grasp" pos="0 0 0.16"/>
                    <body name="peg" pos="0.006 -0.01 0.253" gravcomp="1">
                      <geom type="cylinder" size="0.03 0.035" rgba="0.6 0.8 0.5 1" mass="0.1" contype="1"/>
                      <geom fromto="0 0 -0.035 0 0 -0.09" size="0.003" material="rubber"/>
                    </body>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>

    <body name="target" mocap="true">
      <geom type="cylinder" size="0.0475 0.001" rgba="1 0 0 1"/>
    </body>

    <!-- Its origin is the goal, in the middle of its inner floor. -->
    <body name="box" pos="1.605 0.375 0.585" childclass="box">
      <freejoint name="box"/>
      <geom pos="0 0 -0.003" size="0.066 0.0765 0.002" contype="2"/>
      <geom pos="0.064 0 0.035" size="0.002 0.0765 0.04"/>
      <geom pos="-0.064 0 0.035" size="0.002 0.0765 0.04"/>
      <geom pos="0 0.0745 0.035" size="0.066 0.002 0.04"/>
      <geom pos="0 -0.0745 0.035" size="0.066 0.002 0.04"/>
    </body>
  </worldbody>

  <equality>
    <weld body1="command" body2="link7" relpose="0 0 0 1 0 0 0" solref="0.02 1" solimp="0.9 0.95 0.001"/>
  </equality>
</mujoco>
